"""Data sources, episode storage, and the datasets that batch episodes for training."""

BUILT_IN = {
    "city": "flyvla.datamodules.generation.city:City",
    "site": "flyvla.datamodules.generation.site:SiteSource",
    "openfly": "flyvla.datamodules.readers.openfly:OpenFlyReader",
    "aerialvln": "flyvla.datamodules.readers.aerialvln:AerialVlnReader",
    "uav_flow": "flyvla.datamodules.readers.uav_flow:UavFlowReader",
    "flights": "flyvla.datamodules.readers.flights:FlightLogReader",
    "stored": "flyvla.datamodules.readers.stored:ArrowStoreReader",
    "mix": "flyvla.datamodules.mixture:MixtureSource",
}
