//! One run of a script: what it may do, and the commands that it calls.

use crate::{
    base::slots::{HashSlot, slot_of},
    engine::{Intent, Tx},
    resp::Reply,
    script,
    script::{Host, Input, Refusal, Runnable},
    session::{
        Args, CommandError, Flags, Outcome, Session, acl, dispatch,
        dispatch::Call,
        pause, route,
        scripting::busy::{Kind, Stopwatch},
        table::Spec,
        transaction::lack_of_room,
    },
};

/// A request to run a script, which is ready for the keyspace to be closed.
pub(super) struct Run<'a> {
    pub(super) kind: Kind,
    /// The script, its digest, or the function's name.
    pub(super) subject: &'a [u8],
    pub(super) request: Args<'a>,
    input: Input<'a>,
    no_room: Option<CommandError>,
}

impl<'a> Run<'a> {
    pub(super) fn prepare(
        kind: Kind,
        session: &Session,
        tx: &mut Tx,
        request: Args<'a>,
    ) -> Result<Self, CommandError> {
        let mut args = request;
        let subject = args.bytes()?;
        let count = match kind {
            Kind::Script => args.int()?,
            Kind::Function => args.int_in(.., "Bad number of keys provided")?,
        };
        let count = usize::try_from(count)
            .map_err(|_| CommandError::err("Number of keys can't be negative"))?;
        let keys = args.take(count).map_err(|_| {
            CommandError::err("Number of keys can't be greater than number of args")
        })?;
        let is_read_only = request.spec().row.flags.contains(Flags::READONLY);
        let no_room = if is_read_only { None } else { lack_of_room(session, tx, keys)? };
        if !tx.is_nested() {
            tx.fetch_ahead(Intent::Read, keys)?;
        }
        Ok(Self { kind, subject, request, input: Input { keys, arguments: args.rest() }, no_room })
    }

    pub(super) fn execute(
        mut self,
        script: Runnable<'_>,
        session: &mut Session,
        tx: &mut Tx,
        reply: &mut Reply,
    ) -> Outcome {
        let mut is_read_only = self.request.spec().row.flags.contains(Flags::READONLY);
        match script.flags {
            Some(declared) => {
                self.check_declared(declared, is_read_only, tx)?;
                is_read_only |= declared.contains(script::Flags::NO_WRITES);
            }
            None => dispatch::check_state(tx, Flags::LOADING)?,
        }
        if session.view.is_paused && !tx.is_nested() {
            pause::hold_if(session, !is_read_only)?;
        }
        if !is_read_only {
            // Its result may be all that is left of what it removed, and its memory bounds that.
            let _else_it_may_still_be_short = reply.waive_limit();
        }
        let (db, memory_limit) = (session.db, super::memory_limit(session));
        let no_room = self.no_room.take();
        let is_confined =
            script.flags.is_some_and(|it| !it.contains(script::Flags::ALLOW_CROSS_SLOT_KEYS));
        let confined_to = (is_confined && session.route.routing.is_some())
            .then(|| self.input.keys.first().map(|key| slot_of(key)));
        let (outcome, was_long) = tx.nest(|tx| {
            let stopwatch = Stopwatch::new(self.kind, self.request);
            let mut host = Caller { session, tx, is_read_only, no_room, confined_to, stopwatch };
            (script.run(self.input, memory_limit, &mut host, reply), host.stopwatch.has_started())
        });
        session.db = db;
        if was_long && !tx.is_nested() {
            tx.forget_time();
        }
        Ok(outcome?)
    }

    /// A script that declares flags is refused whole if the server could refuse any of its calls.
    fn check_declared(&mut self, declared: script::Flags, is_read_only: bool, tx: &Tx) -> Outcome {
        if declared.contains(script::Flags::NO_CLUSTER) && tx.engine().is_clustered() {
            return Err(CommandError::err(
                "Can not run script on cluster, 'no-cluster' flag is set.",
            ));
        }
        let writes = !declared.contains(script::Flags::NO_WRITES);
        let mut flags = Flags::LOADING;
        flags.set(Flags::WRITE, writes);
        flags.set(Flags::STALE, declared.contains(script::Flags::ALLOW_STALE));
        dispatch::check_state(tx, flags)?;
        if writes && is_read_only {
            return Err(CommandError::err(
                "Can not execute a script with write flag using *_ro command.",
            ));
        }
        let no_room =
            self.no_room.take().filter(|_| writes && !declared.contains(script::Flags::ALLOW_OOM));
        no_room.map_or(Ok(()), Err)
    }
}

/// The client, on whose behalf a script calls commands.
struct Caller<'a, 'e> {
    session: &'a mut Session,
    tx: &'a mut Tx<'e>,
    is_read_only: bool,
    /// Holds until the first write: a script that has begun to write is let finish.
    no_room: Option<CommandError>,
    /// In a cluster, the slot of a script that may use only one, once that is known.
    confined_to: Option<Option<HashSlot>>,
    stopwatch: Stopwatch<'a>,
}

impl Caller<'_, '_> {
    #[inline]
    fn find(&self, request: &[&[u8]]) -> Result<&'static Spec, Refusal> {
        let command = self.session.shared.table.named(request[0]).ok_or(Refusal::UnknownCommand)?;
        command.resolve(request).map_err(|error| match error {
            CommandError::Arity(_) => Refusal::WrongArity,
            _ => Refusal::UnknownCommand,
        })
    }

    #[inline]
    fn admit(&mut self, call: Call<'_>) -> Outcome {
        acl::check(self.session, call, acl::Context::Script)?;
        let mut admitted = Ok(());
        if self.session.route.routing.is_some() {
            admitted = route::admit_scripted(self.session, call, self.confined_to.as_mut());
        }
        admitted
            .and_then(|()| self.check(call.spec.row.flags))
            .map_err(|error| self.session.reject(Some(call.spec), error))
    }

    #[inline]
    fn check(&mut self, flags: Flags) -> Outcome {
        if !self.stopwatch.has_written() {
            dispatch::check_state(self.tx, flags)?;
        }
        if self.is_read_only && flags.intersects(Flags::WRITE | Flags::MAY_REPLICATE) {
            return Err(CommandError::err(
                "Write commands are not allowed from read-only scripts.",
            ));
        }
        if flags.contains(Flags::WRITE) {
            if let Some(error) = self.no_room.as_ref().filter(|_| flags.contains(Flags::DENYOOM)) {
                return Err(error.clone());
            }
            self.no_room = None;
            self.stopwatch.before_write()?;
        }
        Ok(())
    }
}

impl Host for Caller<'_, '_> {
    fn call(&mut self, request: &[&[u8]], reply: &mut Reply) -> Result<(), Refusal> {
        let spec = self.find(request)?;
        if spec.row.flags.contains(Flags::NOSCRIPT) {
            return Err(Refusal::NotFromScripts);
        }
        let call = Call::new(self.tx, spec, request);
        if let Err(error) =
            self.admit(call).and_then(|()| dispatch::run_nested(self.session, self.tx, call, reply))
        {
            reply.error(error.to_string());
        }
        Ok(())
    }

    fn permits(&mut self, request: &[&[u8]]) -> Result<bool, Refusal> {
        let call = Call::new(self.tx, self.find(request)?, request);
        Ok(acl::permits(self.session, call))
    }

    fn must_stop(&mut self) -> bool {
        self.stopwatch.must_stop(&self.session.shared)
    }
}
