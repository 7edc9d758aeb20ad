"""SmolVLM and Idefics3: a Llama that reads the patches of a SigLIP transformer, several to a token."""
