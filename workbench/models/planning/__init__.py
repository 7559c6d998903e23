"""Choosing the layers to keep in fp32."""
