//! Passwords that are kept outside a source's URL.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::variables::Variables;

#[derive(Clone, PartialEq)]
pub(super) enum Password {
    /// Or there is none.
    InUrl,
    Variable(String),
    /// The file holds nothing else.
    File(PathBuf),
    /// Lines of `host:port:database:user:password`. The file need not exist.
    Pgpass(PathBuf),
}

impl Password {
    /// `passfile` is the URL's parameter of that name.
    pub fn as_libpq_would(passfile: Option<String>, variables: Variables<'_>) -> Self {
        if let Some(password) = variables("PGPASSWORD").filter(|it| !it.is_empty()) {
            return Self::Variable(password);
        }
        let named = passfile.or_else(|| variables("PGPASSFILE")).map(PathBuf::from);
        let file = named.or_else(|| Some(Path::new(&variables("HOME")?).join(".pgpass")));
        file.map_or(Self::InUrl, Self::Pgpass)
    }

    /// `login` is the host, port, database and user.
    pub fn read(&self, login: [&str; 4]) -> Result<Option<String>, String> {
        let text =
            |file| fs::read_to_string(file).map(|it| it.trim_start_matches('\u{feff}').to_owned());
        Ok(match self {
            Self::InUrl => None,
            Self::Variable(password) => Some(password.clone()),
            Self::File(file) => {
                let unread =
                    |cause| format!("cannot read `password_file` {}: {cause}", file.display());
                Some(text(file).map_err(unread)?.trim_end_matches(['\r', '\n']).to_owned())
            }
            Self::Pgpass(file) => text(file).ok().and_then(|text| look_up(&text, login)),
        })
    }
}

fn look_up(pgpass: &str, login: [&str; 4]) -> Option<String> {
    pgpass.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let (mut fields, mut letters) = (vec![String::new()], line.chars());
        while let Some(letter) = letters.next() {
            match letter {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.push(letters.next().unwrap_or(letter)),
                _ => fields.last_mut()?.push(letter),
            }
        }
        let fits =
            |(field, ours): (&String, &str)| field == "*" || field == ours.trim_matches(['[', ']']);
        fields.iter().zip(login).all(fits).then(|| fields.into_iter().nth(4))?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_of_a_pgpass_file_that_fits_gives_the_password() {
        let file = "#*:*:*:*:no\r\n\r\ndb:5432:*:other:no\r\n\\:\\:1:*:shop:app:a\\:b\\\\\r\n*:*:*:app:any";
        assert_eq!(look_up(file, ["[::1]", "5432", "shop", "app"]).unwrap(), "a:b\\");
        assert_eq!(look_up(file, ["db", "5432", "shop", "app"]).unwrap(), "any");
        assert_eq!(look_up(file, ["db", "5432", "shop", "nobody"]), None);
    }
}
