"""Stand-ins for transformers' models and tokenizers."""
