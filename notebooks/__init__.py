"""The notebooks are a package so that `workbench notebooks` can copy them from an installation."""
