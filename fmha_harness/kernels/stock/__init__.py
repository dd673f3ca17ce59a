"""What a stock build of NVIDIA's `fmha.exe` holds, and what its checker can answer. Read from its source."""
