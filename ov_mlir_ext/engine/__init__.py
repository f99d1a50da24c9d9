"""From MLIR text to a program that is built, tuned and checked on one device. It knows no OpenVINO."""
