"""An egress-controlling forward proxy for DeepSeek Harness."""

__version__ = "0.1.0"
