"""Internal. The forward and backward pass, and generation, made fast. It needs torch, transformers and PEFT alone."""
