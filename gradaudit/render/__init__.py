"""Tables and sentences, drawn as markdown or in the terminal. Knows nothing of what they say."""
