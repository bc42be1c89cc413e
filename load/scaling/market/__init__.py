"""One model on GPU types with prices, and on machines that come and go."""
