"""The MLIROp node, and its `evaluate` on OpenVINO's tensors."""
