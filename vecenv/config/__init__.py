"""YAML configs and their schema."""

from vecenv.config.schema import Config, load_callable, load_config, options_from

__all__ = ["Config", "load_callable", "load_config", "options_from"]
