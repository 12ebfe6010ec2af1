"""Settings as users write them, in YAML and as flags. This room knows no kind of stage."""
