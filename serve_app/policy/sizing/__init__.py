"""Whether a model fits a card, worked out from its `config.json`. Every figure is calculated."""
