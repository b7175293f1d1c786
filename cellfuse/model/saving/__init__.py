"""What is stored of a model: its description, its folder, and its machine code with an HMAC."""
