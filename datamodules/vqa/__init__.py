"""Visual question answering (VQA) data: generated in the city, or read from JSON files."""

BUILT_IN = {
    "city": "flyvla.datamodules.vqa.city:CityQuestionSource",
    "files": "flyvla.datamodules.vqa.json_files:FileQuestionSource",
}
