"""ExORL's control tasks, built on dm_control's models. Importing ``tasks`` or ``rewards`` loads no simulator."""
