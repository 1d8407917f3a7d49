"""What `synthesize` starts from, and how its rows are read. The writing needs a model, and is the trainers' work."""
