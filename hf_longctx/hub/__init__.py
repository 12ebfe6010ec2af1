"""What lies beside a model's weights, and its upload. This package knows folders, and no model."""
