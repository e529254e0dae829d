"""What an inference engine returned for its tokens, beside what the model gives them."""
