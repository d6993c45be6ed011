"""What the Python tests and benchmarks share. It needs only pytest, numpy and huggingface_hub."""
