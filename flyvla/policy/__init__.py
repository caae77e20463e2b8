"""The policy model, its serialization, and its PyTorch inference graphs and backends."""
