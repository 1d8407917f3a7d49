"""A tuned model as one file for llama.cpp and Ollama, made and tried with llama.cpp's own programs."""
