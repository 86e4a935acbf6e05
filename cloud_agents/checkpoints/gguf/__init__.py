"""A trained model as one GGUF file, for llama.cpp and Ollama."""
