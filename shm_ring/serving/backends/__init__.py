"""What runs a model: NumPy, torch on the CPU, or torch with CUDA. `_protocol` says how."""
