"""A scan's results for people: tables, sentences, markdown, the terminal and the chart."""
