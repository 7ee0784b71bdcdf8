"""Attention-FFN disaggregation: a mixture-of-experts model's experts, served by a shared pool."""
