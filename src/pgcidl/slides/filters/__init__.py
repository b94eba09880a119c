"""Private. Filters that choose a slide's tiles: functions of an `Overview`, listed in `tiling`."""
