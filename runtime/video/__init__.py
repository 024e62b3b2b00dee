"""Photos, video files and live sources, and the pipeline that carries their frames."""
