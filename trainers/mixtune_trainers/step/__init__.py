"""Internal. One forward pass and its loss, made fast. It needs torch, transformers and PEFT alone."""
