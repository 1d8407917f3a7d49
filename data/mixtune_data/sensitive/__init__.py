"""Keys and personal details that have a fixed form: finding them, and keeping them from the model."""
