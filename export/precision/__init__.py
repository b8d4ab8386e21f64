"""One int8 and fp16 policy for every target, and the search for the layers that must stay in float."""
