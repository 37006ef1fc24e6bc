"""The releases that exist, and the environments that hold them."""
