"""What Forebay is compared with. Nothing here uses Forebay."""
