"""Has a model write questions and answers from documents, and answers to bare prompts."""
