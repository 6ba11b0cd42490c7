//! What a statement that was logged as text means for the rows that we follow.

use super::words::{Token, tokens};

#[derive(Debug, PartialEq)]
pub(super) enum Statement {
    /// Changes no row of ours, and its transaction goes on.
    Harmless,
    /// Changes no row, and ends its transaction.
    End,
    /// Changes at most the tables that it names.
    Definition,
    /// Through a view, a trigger or a function, it may change any table.
    Unknown,
    /// The same, and ends its transaction.
    UnknownEnd,
}

/// `database` is the default one of the session that ran `statement`.
pub(super) fn classify(statement: &str, database: &str) -> Statement {
    let mut words = tokens(statement).map(|token| token.text.to_ascii_uppercase());
    let (first, second) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    match (first.as_str(), second.as_str()) {
        ("BEGIN" | "SAVEPOINT" | "RELEASE", _) | ("XA", "START" | "END") => Statement::Harmless,
        ("COMMIT" | "GRANT" | "REVOKE" | "FLUSH" | "ANALYZE" | "OPTIMIZE", _)
        | ("XA", "ROLLBACK")
        | ("SET", "PASSWORD" | "DEFAULT") => Statement::End,
        // The SELECT that fills a new table may call a function that writes.
        ("CREATE", "TABLE" | "TEMPORARY" | "OR")
            if may_name(statement, "table") && may_name(statement, "select") =>
        {
            Statement::UnknownEnd
        }
        ("CREATE" | "ALTER" | "DROP" | "RENAME" | "TRUNCATE" | "REPAIR", _) => {
            Statement::Definition
        }
        ("INSERT" | "UPDATE" | "DELETE" | "REPLACE", _)
            if is_rds_bookkeeping(statement, database) =>
        {
            Statement::Harmless
        }
        ("INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "SELECT" | "WITH" | "DO", _)
        | ("ROLLBACK", "TO") => Statement::Unknown,
        _ => Statement::UnknownEnd,
    }
}

/// Amazon RDS writes constants to tables such as `mysql.rds_heartbeat2`, and logs that as text.
/// Tables of that database can have no triggers.
fn is_rds_bookkeeping(statement: &str, database: &str) -> bool {
    const ALLOWED: [&str; 13] = [
        "values",
        "value",
        "id",
        "name",
        "on",
        "duplicate",
        "key",
        "update",
        "set",
        "where",
        "and",
        "null",
        "in",
    ];
    let name = |token: Token<'_>| token.name().unwrap_or_default().to_ascii_lowercase();
    let mut rest =
        tokens(statement).skip(1).skip_while(|it| it.is("into") || it.is("from")).peekable();
    let (mut schema, mut table) = (database.to_owned(), rest.next().map(name).unwrap_or_default());
    if rest.next_if(|token| token.is(".")).is_some() {
        (schema, table) = (table, rest.next().map(name).unwrap_or_default());
    }
    let is_constant =
        |word: String| word.bytes().all(|it| it.is_ascii_digit()) || ALLOWED.contains(&&*word);
    schema == "mysql"
        && table.starts_with("rds_")
        && rest.next_if(|token| token.is(",")).is_none()
        && rest.map(name).all(is_constant)
}

/// A statement is logged in its session's character set and quoting, so only a plain name is known
/// to look the same there.
pub(super) fn may_name(statement: &str, name: &str) -> bool {
    let in_word = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let (statement, name) = (statement.to_ascii_lowercase(), name.to_ascii_lowercase());
    // Digits before it may be a version, as in `/*!50001users*/`.
    let stands_alone = |(start, _): (usize, &str)| {
        !statement[..start].trim_end_matches(|it: char| it.is_ascii_digit()).ends_with(in_word)
            && !statement[start + name.len()..].starts_with(in_word)
    };
    !name.chars().all(in_word) || statement.match_indices(&name).any(stands_alone)
}

#[cfg(test)]
mod tests {
    use super::{Statement::*, *};

    #[test]
    fn statements_are_judged_by_their_first_words_outside_comments() {
        for (statement, expected) in [
            ("BEGIN", Harmless),
            ("/* commit */ -- begin\n truncate users", Definition),
            ("/*!40000 ALTER TABLE `users` DISABLE KEYS */", Definition),
            ("# create\nInsert into audit values (1)", Unknown),
            ("ROLLBACK TO `a`", Unknown),
            ("XA COMMIT X'61',X'',1", UnknownEnd),
            ("SET STATEMENT x = 1 FOR TRUNCATE users", UnknownEnd),
            ("CREATE TABLE t AS SELECT f()", UnknownEnd),
            ("", UnknownEnd),
            (
                "INSERT INTO mysql.rds_heartbeat2(id, value) values (1,17) ON DUPLICATE KEY UPDATE value = 17",
                Harmless,
            ),
            ("DELETE FROM `mysql`.rds_sysinfo where name = 'innodb_txn_key'", Harmless),
            ("INSERT INTO mysql.rds_heartbeat2 VALUES (1, f())", Unknown),
            ("UPDATE mysql.rds_heartbeat2, name SET id = 1", Unknown),
            ("INSERT INTO rds_heartbeat2 VALUES (1, 1)", Unknown),
        ] {
            assert_eq!(classify(statement, "shop"), expected, "{statement}");
        }
    }

    #[test]
    fn a_name_counts_as_there_unless_it_is_known_not_to_be() {
        assert!(may_name("drop table users_old, `Users`", "users"));
        assert!(may_name("truncate /*!50001users*/", "users"));
        assert!(may_name("truncate gr\u{fffd}\u{fffd}e", "größe"));
        assert!(!may_name("drop table users_old, superusers, v2users", "users"));
    }
}
