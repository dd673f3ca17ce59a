"""The oracle: it makes the inputs, knows the answer in float64, and bounds each element's error."""
