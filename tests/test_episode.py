import numpy as np

from flyvla.episode import Camera, Episode, Landmark


def test_episode_fingerprint_matches_released_value():
    """Stored shards are named after it, so a change would make every imported dataset look out of date."""
    poses = np.array([[0.0, 0, 9, 0], [3, 0, 9, 0]])
    episode = Episode(
        id="a",
        scene="site",
        instruction="Fly to the oak.",
        camera=Camera(fov=1.5, pitch=0.0, width=64, height=32),
        poses=poses,
        goals=poses[-1:, :3],
        arrivals=np.array([1]),
        landmarks=(Landmark(colour="red", shape="tower", size="tall", x=1.0, y=2.0, top=3.0, name="oak", radius=4.0),),
        route=(0,),
    )
    assert episode.fingerprint == "afb6a7cab84d00f4461f811694f27f870d23b395bf3ae6985f9a6d7b1448f24a"
