"""The supported video suffixes, in a module that imports no decoder."""

from dgseg.messages import Message, format_command, format_option

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv"),
)

VIDEO_AS_DATASET_HINT = Message(
    "A video has no labels, and a dataset is a directory of images with labels. Use ",
    format_command("predict"),
    " to segment a video, ",
    format_command("pick"),
    " to make a dataset from its frames, or ",
    format_option("unlabelled"),
    " to train on it.",
)
