"""How far quantization moves a model's predictions, in Degas and in llama.cpp."""
