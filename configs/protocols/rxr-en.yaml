# The RxR-Habitat challenge's rules, on the English instructions alone.
base: rxr
episodes: {languages: [en-IN, en-US]}
