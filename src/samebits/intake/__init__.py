"""Request checking. It needs no back end, so any process can do it."""
