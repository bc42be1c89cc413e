"""What has been public stays public, unless the changelog tells users of its going."""

from tests.support.surface import announced, stored, surface


async def test_a_public_name_goes_only_with_an_entry_in_the_changelog():
    now = await surface()

    assert sorted(line for line in stored() - now if not announced(line)) == [], (
        "Programs depend on these. Bring them back, or name each in CHANGELOG.md with its upgrade step."
    )
    assert sorted(now ^ stored()) == [], "Bring the list up to date: python -m tests.support.surface"
