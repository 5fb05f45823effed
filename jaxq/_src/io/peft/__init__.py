"""LoRA adapters in the folders of Hugging Face's PEFT."""
