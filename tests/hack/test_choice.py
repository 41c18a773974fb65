import pytest

from hack.cluster.choice import Choice
from hack.cluster.provider import provider_for
from hack.errors import SetupError


def choose(**settings):
    return Choice.from_environment({f"KUBECOLLECTIVE_TEST_{k}": v for k, v in settings.items()})


def test_the_ambient_kubeconfig_is_never_chosen():
    assert Choice.from_environment({"KUBECONFIG": "production.yaml"}) == Choice(kind="local")


def test_each_variant_has_a_folder_of_its_own():
    variants = [choose(), choose(KUBERAY="1.5.0"), choose(IMAGES="built"), choose(CLUSTER="kind")]
    assert len({variant.folder for variant in variants}) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"CLUSTER": "minikube"}, "CLUSTER is 'minikube'; it must be local or kind"),
        ({"NODES": "two"}, "NODES is 'two'; it must be a number"),
        ({"KUBECONFIG": "mine.yaml"}, "Set KUBECOLLECTIVE_TEST_REGISTRY too"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(SetupError, match=message):
        choose(**settings)


def test_a_named_kubeconfig_that_is_missing_does_not_fall_back_to_another(tmp_path):
    choice = choose(KUBECONFIG=str(tmp_path / "typo"), REGISTRY="registry.example")
    with pytest.raises(SetupError, match="typo, which is no file"):
        provider_for(choice).find()


def test_kind_without_its_programs_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="Install Docker and kind"):
        provider_for(choose(CLUSTER="kind")).start()
