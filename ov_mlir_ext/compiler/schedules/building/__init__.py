"""What every schedule is written with: the kernel builder, the code for fused formulas, and the cost model."""
