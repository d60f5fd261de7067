"""Studying RoPE: explaining a scaling, fitting one, and the widget that tries them."""
