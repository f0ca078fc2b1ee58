"""A model on the Hugging Face Hub, or in a folder like one, as a case."""
