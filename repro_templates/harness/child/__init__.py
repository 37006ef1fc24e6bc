"""This folder is put on PYTHONPATH, so that each Python that a script starts runs our sitecustomize."""
