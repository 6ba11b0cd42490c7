//! Joins each second's notices into incidents, which keep their worst moment and their cause.

use std::time::{Duration, Instant};

use super::notices::Notice;

/// Trouble that is back within this time is the same incident.
const LULL: Duration = Duration::from_secs(15);
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
const MAX_ENDED: usize = 20;

pub(super) struct Incident {
    pub(super) began: Instant,
    pub(super) seen: Instant,
    /// `None` once it has ended.
    pub(super) current: Option<Notice>,
    pub(super) peak: Notice,
}

/// In the order of their beginnings.
#[derive(Default)]
pub(super) struct Incidents(pub(super) Vec<Incident>);

impl Incidents {
    /// `bursts` are notices of the latest second alone. They begin nothing, but may be a peak.
    pub(super) fn advance(&mut self, notices: Vec<Notice>, bursts: Vec<Notice>, now: Instant) {
        self.0.iter_mut().for_each(|incident| incident.current = None);
        for notice in notices {
            if notice.kind == "source" {
                self.0.retain(|it| {
                    it.current.is_some() || now - it.seen >= LULL || !it.is_symptom_of(&notice)
                });
            }
            match self.ongoing(&notice, now) {
                Some(incident) => {
                    incident.consider(&notice);
                    (incident.seen, incident.current) = (now, Some(notice));
                }
                None => {
                    let (peak, current) = (notice.clone(), Some(notice));
                    self.0.push(Incident { began: now, seen: now, current, peak });
                }
            }
        }
        for burst in bursts {
            self.ongoing(&burst, now).into_iter().for_each(|incident| incident.consider(&burst));
        }
        let mut ended = self.0.iter().filter(|it| it.current.is_none()).count();
        self.0.retain(|it| {
            let goes = it.current.is_none()
                && (it.peak.is_routine || now - it.seen > KEPT_FOR || ended > MAX_ENDED);
            ended -= usize::from(goes);
            !goes
        });
    }

    fn ongoing(&mut self, notice: &Notice, now: Instant) -> Option<&mut Incident> {
        let is_same = |it: &Notice| (it.kind, &it.subject) == (notice.kind, &notice.subject);
        self.0.iter_mut().rfind(|it| is_same(&it.peak) && now - it.seen < LULL)
    }
}

impl Incident {
    /// Until its queries are seen to fail, a source's outage looks like a crowd, a surge or slowness.
    fn is_symptom_of(&self, outage: &Notice) -> bool {
        let Notice { kind, subject, prefixes, .. } = &self.peak;
        match *kind {
            "breakdown" | "avalanche" => prefixes.iter().any(|it| outage.prefixes.contains(it)),
            _ => matches!(*kind, "waits" | "stuck") || subject == "UNAVAILABLE",
        }
    }

    fn consider(&mut self, notice: &Notice) {
        let rank = |it: &Notice| (!it.is_routine, it.weight);
        let tone = if notice.tone > self.peak.tone { notice.tone } else { self.peak.tone };
        let cause = self.peak.cause.take().or(notice.cause.clone());
        if rank(notice) > rank(&self.peak) {
            self.peak = notice.clone();
        }
        (self.peak.tone, self.peak.cause) = (tone, cause);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::notices::Tone, *};

    fn notice(kind: &'static str, weight: f64) -> Notice {
        let notice = Notice::new(kind, Tone::Warn, "", "", "");
        Notice { weight, prefixes: vec!["user:".into()], ..notice }
    }

    fn peaks(seconds: Vec<Vec<Notice>>) -> Vec<(&'static str, f64)> {
        let (mut incidents, start) = (Incidents::default(), Instant::now());
        for (second, notices) in (0..).zip(seconds) {
            incidents.advance(notices, Vec::new(), start + Duration::from_secs(second));
        }
        incidents.0.iter().map(|it| (it.peak.kind, it.peak.weight)).collect()
    }

    #[test]
    fn an_incident_keeps_its_peak_through_a_lull_and_ends_after_one() {
        let flood = |rate| vec![notice("penetration", rate)];
        let mut seconds = vec![flood(300.0), flood(1500.0), Vec::new(), flood(221.0)];
        assert_eq!(peaks(seconds.clone()), [("penetration", 1500.0)]);
        seconds.extend(vec![Vec::new(); 20].into_iter().chain([flood(60.0)]));
        assert_eq!(peaks(seconds), [("penetration", 1500.0), ("penetration", 60.0)]);
    }

    #[test]
    fn an_outage_takes_the_place_of_what_it_first_looked_like() {
        let seconds =
            vec![vec![notice("breakdown", 80.0)], vec![notice("source", 9.0)], Vec::new()];
        assert_eq!(peaks(seconds), [("source", 9.0)]);
    }
}
