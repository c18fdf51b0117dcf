"""Which requests draft and how many tokens, from acceptance rates and measured costs."""
