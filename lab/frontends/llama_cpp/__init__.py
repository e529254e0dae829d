"""A GGUF file as a candidate: the user's own llama.cpp runs it, and every node is dumped."""
