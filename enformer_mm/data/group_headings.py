"""Column and field names that identify a patient, an exam or a video."""

import re
import unicodedata
from enum import IntEnum
from functools import lru_cache


class GroupLevel(IntEnum):
    """The granularity of a group identifier, ordered from coarsest to finest."""

    PATIENT = 1
    EXAM = 2
    VIDEO = 3


_NOUNS = {
    GroupLevel.PATIENT: (
        "group patient patienten pat pt subject subj participant person individual proband "
        "paciente paziente pacjent pacjenta pacient patientin potilas hasta sujet sujeto "
        "pid mrn medicalrecord hospitalnumber hospitalno nhs chart ipp nhc uhid "
        "пациент пациента 患者 病人 病历 病歷 住院 门诊 受试者 カルテ 환자"
    ),
    GroupLevel.EXAM: (
        "case exam examination study studyinstance procedure accession visit encounter session "
        "admission colonoscopy endoscopy gastroscopy fall untersuchung untersuchungs examen exame "
        "esame estudio estudo etude caso cas onderzoek badanie badania procedimiento dossier "
        "исследование исследования 病例 检查 檢查 検査 症例 검사"
    ),
    GroupLevel.VIDEO: (
        "video vid clip sequence seq recording movie film series seriesinstance sequenz aufnahme "
        "видео 视频 動画 비디오"
    ),
}
_QUALIFIERS = (
    "id ids uid uuid guid identifier identifiant identificador no nr num number nummer numero "
    "numer n name nom nombre nome code codigo codice kennung key hash index idx ref pseudonym "
    "pseudo anon anonymous anonymized anonymised hashed unique source src original orig parent "
    "full first last file filename path url folder dir de du del do da di of dicom "
    "номер код имя фио 编号 編號 号 號 姓名 名称 名 番号 氏名 번호 명"
)


def normalize_heading(heading: str) -> str:
    """Return the letters and digits of `heading`, in lower case and without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", heading).casefold()))


def _join_alternatives(terms: str) -> str:
    return "|".join(map(normalize_heading, terms.split()))


_AFFIXES = f"(?:{_join_alternatives(_QUALIFIERS)}){{0,3}}"
_PATTERNS = {
    level: re.compile(f"{_AFFIXES}(?:{_join_alternatives(nouns)}){_AFFIXES}")
    for level, nouns in _NOUNS.items()
}


@lru_cache(maxsize=1024)
def get_group_level(heading: str) -> GroupLevel | None:
    """Return the `GroupLevel` of `heading`, or None if it is not a group identifier.

    For example, 'Patient-Nr.' gives `PATIENT` and 'patient_age' gives None.
    """
    text = normalize_heading(heading)
    return next((level for level, pattern in _PATTERNS.items() if pattern.fullmatch(text)), None)


def is_group_heading(heading: str) -> bool:
    """Return whether the column or field `heading` identifies a patient, an exam or a video."""
    return get_group_level(heading) is not None
