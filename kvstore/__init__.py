"""An MXNet-style key-value parameter store."""
