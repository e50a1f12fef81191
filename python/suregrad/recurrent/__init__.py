"""`LSTM`: a fused recurrent layer."""
